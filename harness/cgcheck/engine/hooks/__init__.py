"""All that cgcheck patches or reads inside vLLM and its libraries, each declared once."""
