# The messages of Dynamo's mocker. Those of Dynamo's runtime are in failures/libraries/dynamo.yaml.

mark: 'dynamo[./]mocker'
