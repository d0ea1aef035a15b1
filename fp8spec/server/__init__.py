"""The HTTP server: vLLM's API over one engine."""
