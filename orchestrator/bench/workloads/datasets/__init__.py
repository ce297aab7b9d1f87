"""Requests from the user's own file: ShareGPT, messages, prompts or a Mooncake trace."""
