"""One decoder for each kind of answer. `tasks.answers` lists them in the order in which they are tried."""
