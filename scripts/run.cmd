@echo off
rem Sets up .venv if needed, then runs `llmrun ARGS`.
call "%~dp0setup.cmd" || exit /b 1
"%~dp0..\.venv\Scripts\llmrun.exe" %*
