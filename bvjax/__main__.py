import sys

from bvjax._cli.main import main

sys.exit(main())
