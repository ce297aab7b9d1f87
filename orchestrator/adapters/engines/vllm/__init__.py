"""vLLM. ATOM and Dynamo's mocker copy many of its flags, so they import from here."""
