"""The HTTP API: OpenAI routes and SGLang routes."""
