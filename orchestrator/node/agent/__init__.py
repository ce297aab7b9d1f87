"""The program that starts, watches and stops servers on a node, on the controller's behalf.

It uses only the standard library of Python 3.8, so that nodes need nothing installed. The
controller sends its source over each connection (bundle.py) and then makes requests (protocol.py).
Start reading at requests.py. To add a request, add a public method to `Agent` there.

Each server runs under a supervisor (supervisor.py), which outlives the connection. In requests, a
`process` is a planned server's id, "DEPLOYMENT/NAME", which is also the path of its folder on the
node. Supervisors that an earlier release started may still be running, so the files in that folder
must keep their format.
"""

# Each reply starts with this, because login scripts may print to the same stream.
REPLY_PREFIX = "orch-agent:"
