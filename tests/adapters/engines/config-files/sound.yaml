tp_size: 8
page-size: 16
log-requests: false
