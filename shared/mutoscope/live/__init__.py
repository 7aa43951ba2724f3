"""The bus's side of live tables: checks on events, their streams, and who keeps them."""
