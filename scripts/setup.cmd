@echo off
rem Called by run.cmd and test.cmd. Brings .venv up to date with the first Python that is new enough.
setlocal
set "check=import sys; sys.exit(sys.version_info < (3, 11))"
set python="%~dp0..\.venv\Scripts\python.exe"
if exist %python% goto found
set "python=py -3"
%python% -S -c "%check%" 2>nul
if not errorlevel 1 goto found
set "python=python"
%python% -S -c "%check%" 2>nul
if not errorlevel 1 goto found
echo error: llmrun needs Python 3.11 or later, and none is on the PATH. Install one and run this again. 1>&2
exit /b 1
:found
%python% "%~dp0setup_venv.py" %*
exit /b %errorlevel%
