"""One folder for each library whose models hf_sparse plugs into. None imports another."""
