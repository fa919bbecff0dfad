"""`python -m hf_icv`"""

from hf_icv.cli.app import main

main()
