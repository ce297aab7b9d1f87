nnodes: 2
