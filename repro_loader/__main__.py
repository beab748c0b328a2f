from repro_loader.cli import main

raise SystemExit(main())
