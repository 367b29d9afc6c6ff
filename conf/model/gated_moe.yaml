name: gated_moe
