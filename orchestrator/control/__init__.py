"""Acts on hosts: preflight, launch, health, sweep and teardown."""
