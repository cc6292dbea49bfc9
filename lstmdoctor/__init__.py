"""Tells you what is wrong with your trained LSTM."""
