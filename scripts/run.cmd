@echo off
rem Sets up .venv if needed, then runs `llmrun ARGS`.
if "%~1"=="setup" (call "%~dp0setup.cmd" %2 %3 %4) else (call "%~dp0setup.cmd")
if errorlevel 1 exit /b 1
"%~dp0..\.venv\Scripts\llmrun.exe" %*
exit /b %errorlevel%
