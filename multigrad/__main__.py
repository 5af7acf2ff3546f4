from multigrad.cli import main

raise SystemExit(main())
