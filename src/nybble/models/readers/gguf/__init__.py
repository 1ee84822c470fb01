"""llama.cpp's files, which hold the configuration and the tokenizer as well as the weights."""
