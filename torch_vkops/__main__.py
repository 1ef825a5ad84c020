import sys

from torch_vkops.tools.cli import main

if __name__ == "__main__":
    sys.exit(main())
