"""SGLang's and vLLM's flags. Each is renamed, converted, ignored, or refused as a missing feature.

A flag that no table here lists is a mistake, and is never taken for one of those.
"""
