"""TensorRT-LLM. Most of its settings go in a YAML config file, and MPI starts its ranks."""
