"""Episodes on request: samplers, pools of them, and evaluation."""
