# Dynamo's runtime, in its front end and its workers. ../signatures.py says what each list is for.

signatures:
  - code: frontend-flag
    pattern: 'Unknown arguments specified: '
    cause: the installed Dynamo's front end does not take one of its flags
    remedy: Make frontend.version that of the image, or remove the flag from router.flags.
  - code: no-model-card
    pattern: Failed to fetch model '(?P<model>[^']+)'
    cause: $model is no folder there, and Dynamo could not download it
    remedy: Put it under model_dir on every host, since the front end reads its tokenizer too.
  - code: no-jetstream
    pattern: JetStream not available
    cause: it cannot use the JetStream of this NATS
    remedy: Use nats-server 2.10 or later, through programs in the cluster file or services.nats.image.
  - code: no-etcd
    kind: hang
    pattern: etcd not reachable yet
    cause: it cannot reach etcd
    remedy: Check interface in the cluster file, the firewall, and any ETCD_ENDPOINTS under env.
