tensor-parallel-size: 2
enable-metrix: true
