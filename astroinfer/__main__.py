from astroinfer.cli import main

main()
