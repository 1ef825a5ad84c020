import sys
import warnings

from torch_vkops.cli import main

if __name__ == "__main__":
    # On the command line there is no user code for a warning to point at.
    warnings.formatwarning = lambda message, *args, **kwargs: f"warning: {message}\n"
    sys.exit(main())
