"""`python -m jaxsparse`"""

import sys

from jaxsparse._src.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
