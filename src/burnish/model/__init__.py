"""Loading models and running them: the attention hook, packing, the chunked head and the CPU kernel."""
