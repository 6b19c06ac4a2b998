from gradnet.cli.main import main

raise SystemExit(main())
