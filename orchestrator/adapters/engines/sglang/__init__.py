"""SGLang. The rules on MoRI and DeepEP are in `a2a_rules.py`, and all others in `rules.py`."""
