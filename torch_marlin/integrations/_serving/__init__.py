"""What the plug-ins for vLLM and SGLang share: receiving tensors, checking that all came, and slicing them for a rank.

Nothing here imports an engine.
"""
