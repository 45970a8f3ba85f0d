@echo off
rem Sets up .venv if needed, then runs the linter, the type checker, the import rules and `pytest ARGS`.
setlocal
set "LLMRUN_PREBUILT=off"
call "%~dp0setup.cmd" --dev
if errorlevel 1 exit /b 1
"%~dp0..\.venv\Scripts\python.exe" "%~dp0check.py" %*
exit /b %errorlevel%
