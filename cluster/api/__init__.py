"""The HTTP API: OpenAI's routes, SGLang's, and the operator's."""
