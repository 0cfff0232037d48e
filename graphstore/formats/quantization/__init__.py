"""What a config says of quantisation, and the types and bytes that follow for each weight."""
