"""Simulated engines, which take the place of the real engine processes under --sim.

A simulated engine has the real one's flags, ports, log lines, metrics and bad habits, and can be
told to have faults. It loads no model, and its timings are invented, so it predicts no performance.

programs/ has a module for each program that can be simulated. They are built from process.py, for
starting up, and model.py, for answering requests. faults.py lists the faults.
"""
