"""GLM-4.1V, GLM-4.6V-Flash and GLM-OCR."""
