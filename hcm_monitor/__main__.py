from hcm_monitor.cli import main

main()
