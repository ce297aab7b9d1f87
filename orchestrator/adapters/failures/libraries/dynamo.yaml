# Dynamo's runtime, in its front end and its workers. ../signatures.py says what each list is for.

signatures:
  - code: frontend-flag
    pattern: 'Unknown arguments specified: '
    cause: the installed Dynamo's front end does not accept one of the flags
    remedy: >-
      Set frontend.version to the image's Dynamo version, or remove the flag from router.flags.
  - code: no-model-card
    pattern: Failed to fetch model '(?P<model>[^']+)'
    cause: >-
      $model is not a folder on that host, and Dynamo could not download it
    remedy: Put the model under model_dir on every host, since the front end reads its tokenizer too.
  - code: no-jetstream
    pattern: JetStream not available
    cause: Dynamo cannot use JetStream on this NATS server
    remedy: >-
      Use nats-server 2.10 or later. Give its path under programs in the cluster file, or set
      services.nats.image.
  - code: no-etcd
    kind: hang
    pattern: etcd not reachable yet
    cause: the process cannot reach etcd
    remedy: Check interface in the cluster file, the firewall, and any ETCD_ENDPOINTS under env.
