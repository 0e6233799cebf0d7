mod importing;
mod operating;
mod submitting;
