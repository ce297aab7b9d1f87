"""What orch knows about outside programs, such as engines and routers. Nothing here does I/O."""
