import sys

from hf_sparse.cli.main import main

sys.exit(main())
