"""What a hand-off is: what each side holds, who is admitted, and the conversion. It imports no vLLM."""
