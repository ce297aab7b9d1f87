"""What a node says of itself, for tests that have none."""

from orchestrator.deploy.doctor.survey import Survey


def survey_of(**fields):
    usual = {"address": "10.0.0.1", "address_problem": [], "python": "3.11", "rdma": {}}
    usual |= {"limits": {"nofile": -1, "memlock": -1}, "free_bytes": 1 << 40, "gpus": "no tool"}
    return Survey(**usual | fields)
