"""Mistral 3, Ministral 3 and LightOnOCR."""
