# The messages of Dynamo's mocker. Those of Dynamo's runtime are in failures/stacks/dynamo.yaml.

mark: 'dynamo[./]mocker'
