"""bf16 in 12 bits: sign and mantissa, and a 4-bit code for the exponent."""
