#!/bin/sh
/tmp/wt/lead/.venv/bin/python -c pass
