"""The signature of vLLM's and SGLang's `fused_experts`, in terms of moecheck's tensors and parameters."""
