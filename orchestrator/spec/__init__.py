"""The files that users write, the frozen plan that they compile to, and the errors about both."""
