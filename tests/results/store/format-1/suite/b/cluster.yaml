hosts:
- 127.91.0.1
- 127.91.0.2
transport: local
