import sys

from mindspore_fused.cli import main

sys.exit(main())
