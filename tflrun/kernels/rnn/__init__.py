"""The loop over time of LSTM and RNN layers."""
